"""Models the hours that an H100 takes for 100,000 replies in our own loop.

python -m bench.fullsize_replies [8b 30b hybrid hybrid-unjoined 70b-4 70b-8 8b-measured] [--count 2048] [--limit 2048]
"""

import argparse
import importlib

from bench import standin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["8b", "30b"])
    parser.add_argument("--count", type=int, default=2048, help="prompts")
    parser.add_argument("--limit", type=int, default=2048, help="the most tokens of a reply")
    parser.add_argument("--longest-prompt", type=int, default=2048)
    options = parser.parse_args()
    standin.install()
    replies = importlib.import_module("bench.standin.replies")
    sizes = replies.draw_sizes(options.count, options.longest_prompt, options.limit)
    for case in options.cases:
        if case == "8b-measured":  # What bench.gpu measured at 6,800 tokens/s, with whole rows.
            print(f"{case}: {replies.simulate('8b', [(128, 256)] * 512, 256)}", flush=True)
        else:
            print(f"{case}: {replies.simulate(case, sizes, options.limit)}", flush=True)


if __name__ == "__main__":
    main()
