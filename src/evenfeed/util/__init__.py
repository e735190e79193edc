"""Small helpers that every layer may use. They know nothing of loaders."""
