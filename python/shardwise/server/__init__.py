"""OpenAI's HTTP interface to one model.

A request passes `connection`, `gate` (`access`, errors, log) and `endpoint` (body, queue, disconnects). `workers` take
it through `schema` (fields), `prompts` (tokens) and `orders`. `relay` brings the engine's progress to the event loop,
`choices` makes text of it, and `replies` sends that in one of the `formats`. Only `limits` may be imported without
the `serve` extra.
"""
