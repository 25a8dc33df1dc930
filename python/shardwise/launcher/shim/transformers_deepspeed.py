"""`transformers.deepspeed`, which older ZeRO-Inference scripts import and transformers has since moved."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("transformers.integrations.deepspeed")
