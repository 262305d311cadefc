"""The mistakes that ``commlayer port --check`` finds. A check reports nothing where it is unsure."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from commlayer.port.checks import bagua, buffers, ranks
from commlayer.port.checks.reach import Reach
from commlayer.port.finding import Advice, Finding, found
from commlayer.port.survey import Survey, Target


def findings(survey: Survey) -> Iterator[Finding]:
    checks: dict[str, Callable[[Target], Advice]] = {
        "CL101": ranks.local_rank_flag,
        "CL102": buffers.unused_result,
        "CL103": buffers.list_for_tensor,
        "CL104": bagua.missing_module,
        "CL105": ranks.rank_as_device,
        "CL106": ranks.gpu_as_sampler_rank,
        "CL107": ranks.context_as_device,
        "CL108": Reach(survey).guarded_collective,
        "CL109": bagua.torch_op,
        "CL110": bagua.silent_fallback,
    }
    for target in survey.targets.values():
        for code, check in checks.items():
            yield from found(survey.project, code, check(target))
