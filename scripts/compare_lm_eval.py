"""Scores a model with lm-evaluation-harness through the server and through transformers.

The task is a small one that this script writes, so nothing but the model is downloaded. It needs
`pip install "lm_eval[api,hf]"`, and exits with status 1 if the two disagree.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
import typer
from lm_eval.tasks import TaskManager
from serving_client import running_server

TOLERANCE = 1e-3  # in the log-likelihood of a continuation, for each of its tokens
# The first choice is the right one. These are model-labelled.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Madrid", "The city of Rome"],
    "Which planet is closest to the Sun?": ["Mercury", "Neptune", "The red planet, Mars"],
    "What do bees make?": ["Honey", "Milk and butter", "Paper"],
    "How many legs does a spider have?": ["Eight", "Two", "More than a hundred"],
    "What is frozen water called?": ["Ice", "Steam", "Crème brûlée"],
    "Which language is spoken in Tokyo?": ["Japanese (日本語)", "Swedish", "Portuguese"],
    "What is 12 + 30?": ["42", "1230", "18"],
    "Which animal barks?": ["A dog.", "A goldfish.", "An owl."],
}


def write_task(folder: Path) -> dict[str, Any]:
    """Writes the questions, and returns the task's config."""
    path = folder / "questions.jsonl"
    rows = [{"question": key, "choices": value, "answer": 0} for key, value in QUESTIONS.items()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return {
        "task": "local_questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }


def score(task: dict[str, Any], backend: str, **arguments: object) -> tuple[float, list[Any]]:
    """Returns the accuracy, and each continuation's log-likelihood and whether it is greedy."""
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(
        backend, arguments, [dict(task)], device="cpu", task_manager=manager, bootstrap_iters=0
    )
    samples = sorted(found["samples"][task["task"]], key=lambda sample: sample["doc_id"])
    answers = [answer for sample in samples for answer in sample["filtered_resps"]]
    return found["results"][task["task"]]["acc,none"], answers


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    options = "--dtype", "float32", "--max-model-len", 2048, "--max-num-seqs", 1
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(Path(folder))
        with running_server(model, *options) as server:
            url = f"{server.url}/v1/completions"
            accuracy, ours = score(task, "local-completions", model=model, base_url=url)
        expected, theirs = score(task, "hf", pretrained=model, dtype="float32")
    # A continuation has a token at least, so its whole difference bounds that of each token.
    difference = max(abs(a[0] - b[0]) for a, b in zip(ours, theirs, strict=True))
    is_greedy_alike = [a[1] for a in ours] == [b[1] for b in theirs]
    print(f"Accuracy: {accuracy:.3f} through the server, and {expected:.3f} through transformers.")
    print(f"The largest difference in {len(ours)} log-likelihoods is {difference:.1e}.")
    if not (difference <= TOLERANCE and is_greedy_alike):
        sys.exit("error: the server and transformers disagree.")


if __name__ == "__main__":
    typer.run(main)
