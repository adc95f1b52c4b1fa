site_name: eachgrad
theme: readthedocs
extra_css: [tables.css]
nav:
  - Overview: index.md
  - Train privately:
      - The trainer: private-training.md
      - Hugging Face: transformers.md
      - Lightning: lightning.md
      - Inside a framework: frameworks.md
      - People: people.md
      - One GPU: gpu.md
      - Many GPUs: parallel.md
      - More accuracy for each ε: mechanisms.md
      - The compiled step: compiled.md
  - Publish the result:
      - The guarantee: guarantee.md
      - The log and the report: report.md
      - An audit: audit.md
  - Get gradients and curvature:
      - Per-sample gradients: per-sample.md
      - Curvature: curvature.md
      - Rules: rules.md
  - Build and deploy:
      - Layers: layers.md
      - Sharding: sharding.md
      - ONNX and TensorRT: export.md
  - Come from:
      - Opacus: opacus.md
      - BackPACK: backpack.md
  - Figures:
      - Performance: performance.md
      - Results: results.md
      - Fashion-MNIST: fashion-mnist.md
  - Reference:
      - Where it has been tested: tested.md
      - CPU kernels: kernels.md
      - API reference: api.md
      - Architecture: architecture.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            show_root_heading: true
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_"]
hooks:
  - .ci/doctest_blocks.py
