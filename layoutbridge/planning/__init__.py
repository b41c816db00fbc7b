"""From layouts to steps. Planning sees integers and types: no tensor, address or library."""
