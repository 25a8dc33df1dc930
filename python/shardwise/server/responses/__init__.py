"""OpenAI's Responses interface, with no stored state. `schema` is its body, `route` translates it, `reply` answers."""
