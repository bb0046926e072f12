"""Writing a model in other formats. Each writer reads its file back to check it. Internal."""
