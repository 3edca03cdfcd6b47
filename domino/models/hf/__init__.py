"""What is particular to transformers: its plans, arguments, loss, attention, files and Trainer."""
