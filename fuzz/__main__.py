"""Runs random programs, and prints each failure as a few lines that `fuzz.judge.judge` takes."""

import argparse
import collections
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from fusedsl.backends.cpu.host import OLDER_CPUS, host
from fuzz.cases import Case
from fuzz.generator import BACKENDS, CPUS, generate
from fuzz.judge import FAILURES, PASSED, Verdict
from fuzz.reach import PARTS, SHARED_LAUNCH
from fuzz.shrinking import shrink
from fuzz.workers import Worker

PROGRESS_EVERY = 250
LEAST_PASSED = 3 / 4
LEAST_BY_HAND = 1 / 8
LEAST_FOR_SHARES = 100  # in fewer programs, those shares are a matter of chance


class Result(NamedTuple):
    case: Case
    verdict: Verdict


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="of seeds")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--backend", choices=list(BACKENDS), help="only this one")
    parser.add_argument("--loops", action="store_true", help="in every program")
    parser.add_argument("--no-shrinking", action="store_true")
    parser.add_argument("--first-failure", action="store_true", help="stop there")
    options = parser.parse_args()
    seeds = iter(range(options.first, options.first + options.count))
    results: list[Result] = []
    with ThreadPoolExecutor(options.jobs) as threads:
        jobs = [threads.submit(_search, seeds, options, results) for _ in range(options.jobs)]
    for job in jobs:
        job.result()
    print(_summary(results))
    outcomes = [verdict.outcome for _, verdict in results]
    passed, by_hand = outcomes.count(PASSED), sum(verdict.by_hand for _, verdict in results)
    straight = sum(x.verdict.outcome == PASSED and not x.case.has_loops for x in results)
    is_too_few = passed < LEAST_PASSED * len(outcomes) or by_hand < LEAST_BY_HAND * straight
    if is_too_few and len(outcomes) >= LEAST_FOR_SHARES:
        print("Too few ran to the end, or under a random schedule, for this search to mean much")
        return 1
    return any(outcome in FAILURES for outcome in outcomes)


def _search(seeds: Iterator[int], options: argparse.Namespace, results: list[Result]) -> None:
    deadline = time.monotonic() + options.seconds
    with closing(Worker()) as worker:
        while time.monotonic() < deadline and (seed := next(seeds, None)) is not None:
            case = worker.call(generate, seed, options.backend, options.loops)
            results.append(result := Result(case, worker.judge(case)))
            if result.verdict.outcome in FAILURES:
                case, verdict = result if options.no_shrinking else _shrink_failure(result, worker)
                print(f"\nSeed {seed} {verdict.outcome}: {verdict.detail}\n{case!r}", flush=True)
                deadline = 0 if options.first_failure else deadline
            if len(results) % PROGRESS_EVERY == 0:
                print(f"\nUp to seed {seed}\n{_summary(results)}", file=sys.stderr, flush=True)


def _shrink_failure(result: Result, worker: Worker) -> Result:
    def fails(case: Case) -> bool:
        verdict = worker.judge(case)
        return (verdict.outcome, verdict.cause) == (result.verdict.outcome, result.verdict.cause)

    case = shrink(result.case, fails)
    verdict = worker.judge(case)
    return Result(case, verdict) if verdict.outcome in FAILURES else result


def _summary(results: list[Result]) -> str:
    by_hand = sum(verdict.by_hand for _, verdict in results)
    lines = [f"{len(results)} programs, {by_hand} of them under random legal schedules"]
    for backend in BACKENDS:
        verdicts = [verdict for case, verdict in results if case.backend == backend]
        counts = collections.Counter(verdict.outcome for verdict in verdicts)
        checked = sum(verdict.checked for verdict in verdicts) / max(counts[PASSED], 1)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        if mixed := sum(verdict.needs_xla for verdict in verdicts):
            tally += f"; {mixed} of those that passed left an operation to XLA"
        lines += [f"{backend}: {tally}; {checked:.0%} of elements checked"] if verdicts else []
    reached = collections.Counter(part for _, verdict in results for part in verdict.reached)
    if with_loops := sum(case.has_loops for case, _ in results):
        names = sorted(reached.keys() - {*PARTS, SHARED_LAUNCH})
        tally = ", ".join(f"{name} {reached[name]}" for name in names)
        lines.append(f"Of {with_loops} programs with loops, those that reached each way: {tally}")
    if any(case.backend == "mosaic" for case, _ in results):
        tally = ", ".join(f"{part} {reached[part]}" for part in (*PARTS, SHARED_LAUNCH))
        lines.append(f"Programs that reached each part of Mosaic GPU: {tally}")
    if untried := [name for name in CPUS if not OLDER_CPUS[name] <= host().features]:
        lines.append(f"Not tried, since this machine cannot run their code: {', '.join(untried)}")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
