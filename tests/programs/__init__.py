"""Programs that need processes of their own. Each prints ``ok`` once all its checks pass."""
