"""A search for flags with Optuna. Its trials are ordinary runs, on seeds that the sweep's final runs do not have."""

import hashlib
import json
import statistics
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from gpu_buffers.run import RunError
from gpu_buffers.run.store import folder

from ..files import whole_rows
from ..report.runs import column_of, is_number
from .job import Job
from .plan import SEARCH, Search

FIRST_SEED, STAGES, TRIALS_BEFORE_PRUNING = 1_000_001, 10, 5
RunJobs = Callable[[Sequence[Job], Callable[[Job], bool]], None]


class Study:
    def __init__(self, search: Search, out: Path) -> None:
        self.search, self.options, self.out = search, search.options, out / SEARCH
        free = (seed for seed in range(FIRST_SEED, 2**31) if seed not in search.setting.seeds)
        self.seeds = [next(free) for _ in range(self.options.seeds)]
        # An edit, or other ranges, make another search. More trials go on with this one.
        example = search.jobs(search.extremes()[0], self.out, self.seeds)[0]
        options = {name: value for name, value in vars(self.options).items() if name != "trials"}
        identity = json.dumps([example.folder.parent.name, search.setting.ranges, options], sort_keys=True)
        journal = example.folder.parents[1] / f"optuna-{hashlib.sha256(identity.encode()).hexdigest()[:10]}.log"
        journal.parent.mkdir(parents=True, exist_ok=True)
        journal.with_name(f"{journal.name}.lock").unlink(missing_ok=True)  # a killed sweep's; this one has the folder
        self.title = " ".join(filter(None, (example.script.stem, example.env_id, search.setting.name)))
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(
            storage=optuna.storages.JournalStorage(JournalFileBackend(str(journal))),
            pruner=optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, n_warmup_steps=STAGES // 3),
            study_name="search",
            direction="minimize" if self.options.lower_is_better else "maximize",
            load_if_exists=True,
        )
        with warnings.catch_warnings(action="ignore"):  # of experimental arguments
            seed = len(self.study.trials)  # a resumed search must not draw its first trials again
            self.study.sampler = optuna.samplers.TPESampler(n_startup_trials=8, seed=seed, constant_liar=True)
        self.seen: dict[int, int] = {}

    def best(self, at_once: int, run: RunJobs) -> dict[str, Any]:
        """Runs the trials that are missing, that many at once, and returns the best one's flags."""
        while True:
            trials = [optuna.Trial(self.study, x._trial_id) for x in self.study.get_trials(states=[TrialState.RUNNING])]
            missing = self.options.trials - len(self.study.trials)
            trials += [self.study.ask() for _ in range(min(missing, at_once - len(trials)))]
            if not trials:
                break
            self.play(trials, run)
        if not self.study.get_trials(states=[TrialState.COMPLETE]):
            raise RunError(f"No trial of {self.title} gave a {self.options.score}. Their logs are under {self.out}.")
        flags = self.study.best_trial.user_attrs["flags"]
        counts = ", ".join(
            f"{len(self.study.get_trials(states=[state]))} {word}"
            for state, word in ((TrialState.PRUNED, "pruned"), (TrialState.FAIL, "failed"))
        )
        words = " ".join(f"{name}={value}" for name, value in flags.items())
        print(f"Best of {len(self.study.trials)} trials ({counts}) of {self.title}: {words}", flush=True)
        return flags

    def play(self, trials: list[optuna.Trial], run: RunJobs) -> None:
        jobs: dict[optuna.Trial, list[Job]] = {}
        for trial in trials:
            trial.set_user_attr("flags", flags := self.suggest(trial))
            try:
                jobs[trial] = self.search.jobs(flags, self.out, self.seeds)
            except RunError as error:  # values that do not go together
                print(f"Trial {trial.number} is refused: {error}", flush=True)
                self.study.tell(trial, state=TrialState.FAIL)
        # Trials that drew the same flags share their runs.
        owners = {job.folder: (trial, job) for trial, own in jobs.items() for job in own}
        pruned: set[Path] = set()

        def is_pruned(job: Job) -> bool:
            trial = owners[job.folder][0]
            if self.options.prune and job is jobs[trial][0] and not job.finished and self.falls_behind(trial, job):
                pruned.add(job.folder.parent)
            return job.folder.parent in pruned

        run([job for _, job in owners.values() if not job.finished], is_pruned)
        for trial, own in jobs.items():
            self.falls_behind(trial, own[0])  # the rest of its curve, which later trials are held against
            scores = [self.score_of(job) for job in own if job.finished]
            if len(scores) == len(own):
                self.study.tell(trial, statistics.fmean(scores))
            elif any(folder.is_live(job.folder) for job in own):
                raise RunError(f"{own[0].title} is still running from an earlier sweep: wait for it, and go on then.")
            else:
                self.study.tell(trial, state=TrialState.PRUNED if own[0].folder.parent in pruned else TrialState.FAIL)

    def suggest(self, trial: optuna.Trial) -> dict[str, Any]:
        flags: dict[str, Any] = {}
        for name, given in self.search.setting.ranges.items():
            if isinstance(given, list):
                flags[name] = trial.suggest_categorical(name, given)
            elif name in self.search.whole_numbers:
                flags[name] = trial.suggest_int(name, given["low"], given["high"], log=given.get("log", False))
            else:
                value = trial.suggest_float(name, given["low"], given["high"], log=given.get("log", False))
                digits = 2 + len(str(int(abs(value) / (given["high"] - given["low"]))))  # more in a narrow range
                flags[name] = min(max(float(f"{value:.{digits}g}"), given["low"]), given["high"])
        return flags

    def score_of(self, job: Job) -> float:
        """As in a report."""
        score, result = self.options.score, folder.read_json(job.folder / folder.RESULT, ())
        logged = [row[score] for row in whole_rows(job.folder / folder.METRICS) if score in row]
        value: Any = result.get(f"eval_{score}", logged[-1] if logged else None)
        if not is_number(value):
            known = ", ".join(name.removeprefix("eval_") for name in result if name.startswith("eval_"))
            raise RunError(f"{job.title} has no score {score!r} for [search]. It has {known}, and its logged metrics.")
        return value

    def falls_behind(self, trial: optuna.Trial, job: Job) -> bool:
        """Reports its curve at each tenth of its steps. It is behind if it is under the earlier trials' median."""
        path = job.folder / folder.METRICS
        size = path.stat().st_size if path.exists() else 0
        if size == self.seen.get(trial.number, 0):
            return False
        self.seen[trial.number] = size
        total, score = folder.read_config(job.folder)["args"]["total_timesteps"], self.options.score
        columns = (score, f"charts/{column_of(score)}", f"eval/{column_of(score)}")
        rows = whole_rows(path)
        column = next((name for name in columns if any(name in row for row in rows)), None)
        stages = {STAGES * row["step"] // total: row[column] for row in reversed(rows) if column in row}
        with warnings.catch_warnings(action="ignore"):  # of stages that it has reported before
            for stage, value in sorted(stages.items()):
                trial.report(value, stage)
        return bool(stages) and max(stages) < STAGES and trial.should_prune()
