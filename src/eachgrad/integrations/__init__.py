"""Private versions of other libraries' trainers. Each module needs the extra of its own name."""
