"""The hooks for FSDP2 and DDP."""
