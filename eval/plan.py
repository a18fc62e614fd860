"""`python -m eval.plan` starts the plan. It lives in train/plan.py, since it times the real training step."""

from train.plan import REPEATS, main, run_plan  # noqa: F401  # HANDOVER

if __name__ == "__main__":
    main()
