"""stepscope for the Hugging Face Trainer and its subclasses."""

from stepscope._extras import needs

with needs("hf"):
    from stepscope.hf._callback import StepscopeCallback
    from stepscope.hf._scanner import Scanner

__all__ = ["Scanner", "StepscopeCallback"]
