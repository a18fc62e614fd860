"""`python -m eval.plan` starts the plan. It lives in train/plan.py, since it times the real training step."""

from train.plan import main

if __name__ == "__main__":
    main()
