"""What the plug-ins of inference engines have in common."""
