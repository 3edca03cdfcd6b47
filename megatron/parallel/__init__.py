"""The device mesh, and everything that cuts a model or its state over it."""
