site_name: eachgrad
theme: readthedocs
nav:
  - Overview: index.md
  - Per-sample gradients: per-sample.md
  - Private training: private-training.md
  - More accuracy for each ε: mechanisms.md
  - The log and the report: report.md
  - The guarantee: guarantee.md
  - Frameworks: frameworks.md
  - Hugging Face: transformers.md
  - Lightning: lightning.md
  - Curvature: curvature.md
  - Layers: layers.md
  - Several processes: parallel.md
  - Export: export.md
  - Examples: examples.md
  - Fashion-MNIST: fashion-mnist.md
  - Coming from Opacus: opacus.md
  - Coming from BackPACK: backpack.md
  - Performance: performance.md
  - On a GPU: gpu.md
  - Rules: rules.md
  - Architecture: architecture.md
  - API reference: api.md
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
