"""What users call that draws on several of the layers below."""
