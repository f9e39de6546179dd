"""Prints each workload's peak device memory at full size, and fails if the card is too small."""

import sys

from embkit.bench._run import Plan, kinds_of, planned_bytes
from embkit.bench._workloads import WORKLOADS
from tests.gpu_check import stages

CARD_BYTES = 80e9


def main() -> None:
    too_large = []
    print("Peak device memory by arithmetic, in GB, as if every peer were installed")
    for name in [*stages.HEADLINE, *stages.OTHERS]:
        spec = WORKLOADS[name]
        kinds = kinds_of(spec, None)
        plan = Plan(stages.ROUNDS, back_to_back=True, one_at_a_time=name in stages.ONE_AT_A_TIME)
        peak = planned_bytes(spec, list(kinds.values()), plan)
        alone = [
            f"{contender} {planned_bytes(spec, [kind], plan) / 1e9:.1f}"
            for contender, kind in kinds.items()
        ]
        how = "one at a time" if plan.one_at_a_time else "together"
        print(f"{name:<9}{peak / 1e9:6.1f} {how}; alone: {', '.join(alone)}")
        if peak > CARD_BYTES:
            too_large.append(name)
    if too_large:
        sys.exit(f"more than {CARD_BYTES / 1e9:g} GB: {', '.join(too_large)}")


if __name__ == "__main__":
    main()
