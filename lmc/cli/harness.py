"""lmc harness: run tasks of lm-evaluation-harness on a model."""

import json
import os
import sys
from contextlib import redirect_stdout
from traceback import walk_tb

from lmc.api import harness_model, load_model
from lmc.cli.arguments import model_parser, parse_with_options
from lmc.errors import UserError, import_extra, suggestion


def run(argv: list[str]) -> int:
    parser = model_parser("harness", "Run tasks of lm-evaluation-harness on a model.")
    add = parser.add_argument
    add("--tasks", nargs="+", required=True, metavar="TASK", help="names of tasks, such as hellaswag")
    add("--include-path", metavar="FOLDER", help="a folder of your own tasks' YAML files, which may run code")
    add("--num-fewshot", type=int, metavar="N", help="examples before each question; default the task's own")
    add("--limit", type=int, metavar="N", help="score only the first N questions of each task")
    add("--chat", action="store_true", help="put questions in the model's chat format")
    add("--batch-size", type=int, default=8, metavar="N", help="default 8")
    add("--no-adapter", action="store_true", help="score an adapter's base alone")
    add("--json", action="store_true", help="print each task's metrics as JSON")
    args, options = parse_with_options(parser, argv, ("mesh", "compute"))
    if (args.num_fewshot or 0) < 0 or (args.limit is not None and args.limit < 1):
        raise UserError("--num-fewshot cannot be negative, and --limit must be at least 1.")
    if args.include_path and not os.path.isdir(args.include_path):
        raise UserError(f"--include-path: there is no folder {args.include_path}.")
    model = harness_model(load_model(args.model, options, base=args.base, adapter=not args.no_adapter), args.batch_size)
    names = [name for word in args.tasks for name in word.split(",") if name]
    tasks = import_extra("lm_eval.tasks", "harness")
    # Otherwise even a local task reports its use to the datasets library's server.
    vars(import_extra("datasets.config", "harness")).update(HF_UPDATE_DOWNLOAD_COUNTS=False)
    evaluator = import_extra("lm_eval.evaluator", "harness")
    # The commit is not shown, and outside a repository git would print an error.
    vars(evaluator).update(get_git_commit_hash=lambda: None)
    # Indexing the harness's thousands of tasks takes seconds, so the user's own are tried first.
    manager = tasks.TaskManager(include_path=args.include_path, include_defaults=False)
    if not set(names) <= set(manager.all_tasks):
        manager = tasks.TaskManager(include_path=args.include_path)
    for name in sorted(set(names) - set(manager.all_tasks)):
        raise UserError(f"There is no task '{name}'.{suggestion(name, manager.all_tasks)} See also --include-path.")
    try:
        with redirect_stdout(sys.stderr):
            results = evaluator.simple_evaluate(
                model,
                tasks=names,
                task_manager=manager,
                num_fewshot=args.num_fewshot,
                limit=args.limit,
                apply_chat_template=args.chat,
                log_samples=False,
                torch_random_seed=None,
            )
    except OSError as error:
        raise UserError(f"A task's data cannot be loaded: {str(error).partition(chr(10))[0]}") from None
    except Exception as error:  # A faulty task raises whatever Jinja, datasets or the harness ran into.
        if any(frame.f_globals.get("__name__") == type(model).__module__ for frame, _ in walk_tb(error.__traceback__)):
            raise
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise UserError(f"The harness cannot run the tasks ({reason}). Check their YAML files and data.") from None
    table = import_extra("lm_eval.utils", "harness").make_table
    print(json.dumps(results["results"], default=float) if args.json else table(results))
    return 0
