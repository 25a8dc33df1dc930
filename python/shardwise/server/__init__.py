"""OpenAI's HTTP interface to one model.

A request passes `gate` (key, errors, log), `endpoint` (body, queue, disconnects), `schema` (fields) and `orders`
(tokens). `relay` brings the engine's progress to the event loop, `choices` makes text of it, and `replies` sends that
in one of the `formats`. Only `limits` may be imported without the `serve` extra.
"""
