"""Fine-tuning on conversations: from their files, through a chat template, to packs of whole examples."""
