"""OpenAI's and Anthropic's HTTP interfaces to one model.

A request passes `connection`, `gate` (`access`, errors, log) and `endpoint` (body, queue, disconnects). `workers` parse
it (`schema`), and have its route prepare the work; `routes` is that interface, and `app` lists the routes. Every chat
goes through `chat`, and all that generates through `prompts` (tokens) and `orders`. `images` gets a chat's
images, perhaps through `fetching`. `relay` brings the engine's
progress to the event loop, `choices` makes pieces of it, and `replies` sends those in the route's format (`formats`).
Only `limits` may be imported without the `serve` extra.
"""
