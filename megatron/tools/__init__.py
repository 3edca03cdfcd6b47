"""The commands around training. Each module has a `main(argv)`."""
