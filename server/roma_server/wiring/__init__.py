"""Building models, toolkits and storage from the settings."""
