"""A patch of torch.compile."""

from __future__ import annotations

from typing import Any


def skip_tokens(wrappers: Any) -> None:
    original = wrappers.FakifiedOutWrapper.pre_compile

    def pre_compile(self: Any, module: Any, *arguments: Any, fw_metadata: Any) -> None:
        original(self, module, *arguments, fw_metadata=fw_metadata)
        if len(self.out_metas) == len(module.graph.output_node().args[0]):  # A later torch may drop them by itself.
            del self.out_metas[: len(fw_metadata.tokens)]  # There are none left if Inductor has removed them.

    wrappers.FakifiedOutWrapper.pre_compile = pre_compile
