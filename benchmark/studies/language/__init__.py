"""What the manual measures of language models."""
