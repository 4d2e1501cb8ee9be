"""Prints the choices that Optuna's TPE wants measured, and reads their rates, until its input ends."""

import json
import sys

import optuna


def main() -> None:
    axes, seed = json.loads(sys.argv[1]), int(sys.argv[2])
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    while True:
        trial = study.ask()
        choices = [
            trial.suggest_int(str(place), 0, axis["size"] - 1)
            if axis["ordered"]
            else trial.suggest_categorical(str(place), list(range(axis["size"])))
            for place, axis in enumerate(axes)
        ]
        print(json.dumps(choices), flush=True)
        answer = sys.stdin.readline()
        if not answer:
            return
        study.tell(trial, float(answer))


if __name__ == "__main__":
    main()
