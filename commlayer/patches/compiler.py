"""A patch of torch.compile."""

from __future__ import annotations

from typing import Any

import torch


def skip_tokens(wrappers: Any) -> None:
    if torch.__version__ >= "2.15":
        return
    original = wrappers.FakifiedOutWrapper.pre_compile

    def pre_compile(self: Any, *arguments: Any, fw_metadata: Any) -> None:
        original(self, *arguments, fw_metadata=fw_metadata)
        del self.out_metas[: len(fw_metadata.tokens)]  # There are none left if Inductor has removed them.

    wrappers.FakifiedOutWrapper.pre_compile = pre_compile
