"""lmc export: write a model as a folder for transformers or PEFT."""

from lmc.cli.arguments import model_parser, parse_with_options
from lmc.cli.main import show
from lmc.cli.signals import stop_requests


def run(argv: list[str]) -> int:
    parser = model_parser(
        "export",
        "Write a model for transformers, or a LoRA or IA3 adapter for PEFT. What they cannot express is "
        "written as safetensors with a config that lmc loads.",
    )
    add = parser.add_argument
    add("out", metavar="OUT", help="a new or empty folder")
    add("--merge", action="store_true", help="fold a LoRA, DoRA or IA3 adapter into its base, and write a plain model")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="default float32, exact")
    add("--overwrite", action="store_true", help="replace an earlier export in OUT")
    args, _ = parse_with_options(parser, argv)
    from lmc.weights.huggingface.export import check_destination, export, stop_advice
    from lmc.weights.opening import open_model

    check_destination(args.out, args.overwrite)
    source = open_model(args.model, args.base)
    with stop_requests():  # SIGTERM too then removes the half-written folder
        exported = export(source, args.out, args.merge, args.dtype, args.overwrite)
    folder, kind, lacking = exported
    adapter = source.base is not None and not args.merge
    if kind == "lmc":
        library = "PEFT" if adapter else "transformers"
        show(f"Wrote {folder} in lmc's own format, because {library} has no counterpart for: {'; '.join(lacking)}.")
    else:
        loader = "AutoModelForImageTextToText" if source.model.image.on else "AutoModelForCausalLM"
        show(f"Wrote {folder}, which {'PeftModel' if adapter else loader}.from_pretrained loads.")
    if adapter and source.base:
        needs_export = kind == "peft" and source.base.step is not None
        show(f"Its base is {source.base.name}{', which PEFT needs as an export too' if needs_export else ''}.")
        if source.kept:
            show(f"The run keeps a copy of it: {source.kept}")
    if advice := stop_advice(exported, source):
        show(advice)
    return 0
