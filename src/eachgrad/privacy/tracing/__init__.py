"""The compiled step: recording a pass, compiling it, and recognising it when it comes again."""
