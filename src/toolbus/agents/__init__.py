"""The YAML agent."""
