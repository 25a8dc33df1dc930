"""Anthropic's Messages interface. `schema` is its body, `route` translates that, and `reply` answers."""
