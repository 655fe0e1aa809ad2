"""Preprocess a parallel corpus, train a small transformer with fairseq, translate, and print BLEU.

The corpus is a folder with train, valid and test files for each language (train.de, train.en, ...), one
tokenised sentence per line. Flags that this script does not know go to fairseq-train.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from pathlib import Path

from sacrebleu import corpus_bleu

SPLITS = ("train", "valid", "test")
RECIPE = """
    --arch transformer --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 128 --decoder-embed-dim 128
    --encoder-ffn-embed-dim 256 --decoder-ffn-embed-dim 256 --encoder-attention-heads 4 --decoder-attention-heads 4
    --encoder-normalize-before --decoder-normalize-before --share-decoder-input-output-embed --dropout 0.1
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 1500 --num-workers 0
    --lr-scheduler polynomial_decay --no-epoch-checkpoints --log-format simple --log-interval 50
"""


def fairseq(command: str, *flags: object) -> None:
    # After `memopt enable`, the plain fairseq-* commands do the same.
    launcher = f"import memopt_fairseq; from fairseq_cli.{command} import cli_main; cli_main()"
    if subprocess.run([sys.executable, "-c", launcher, *map(str, flags)]).returncode:
        sys.exit(f"error: fairseq-{command} failed; its message is above.")


def read_sentences(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"error: {path} is not UTF-8 text. Save it as UTF-8.")
    return [" ".join(line.split()) for line in text.rstrip().split("\n")]


def read_corpus(args: argparse.Namespace) -> dict[str, list[str]]:
    corpus = {}
    for split in SPLITS:
        names = [f"{split}.{language}" for language in (args.source, args.target)]
        source, target = (read_sentences(args.corpus / name) for name in names)
        if len(source) != len(target):
            sys.exit(f"error: {names[0]} has {len(source)} lines but {names[1]} has {len(target)}.")
        corpus |= dict(zip(names, (source, target), strict=True))
    return corpus


def preprocess(args: argparse.Namespace, corpus: dict[str, list[str]]) -> Path:
    data, digest = args.output / "data", hashlib.sha256(json.dumps([corpus, args.words]).encode()).hexdigest()
    done = data / "digest"
    if done.exists():
        if done.read_text() != digest:
            sys.exit(f"error: {args.output} holds a run on another corpus. Choose a new --output.")
        return data
    data.mkdir(parents=True, exist_ok=True)
    for leftover in data.glob("dict.*.txt"):
        leftover.unlink()
    for name, sentences in corpus.items():
        (data / name).write_text("\n".join(sentences) + "\n", encoding="utf-8")
    prefixes = [f"--{split}pref={data / split}" for split in SPLITS]
    sizes = [f"--nwords{side}={args.words}" for side in ("src", "tgt")]
    fairseq("preprocess", "-s", args.source, "-t", args.target, *prefixes, *sizes, "--destdir", data)
    done.write_text(digest)
    return data


def translate(data: Path, checkpoint: Path, beam: int) -> list[str]:
    search = ["--beam", beam, "--batch-size", 100, "--max-len-a", 1.5, "--max-len-b", 10, "--num-workers", 0]
    fairseq("generate", data, "--path", checkpoint, *search, "--results-path", checkpoint.parent)
    lines = (checkpoint.parent / "generate-test.txt").read_text(encoding="utf-8").split("\n")
    hypotheses = [line.split("\t") for line in lines if line.startswith("H-")]
    return [fields[2] for fields in sorted(hypotheses, key=lambda fields: int(fields[0][2:]))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--source", default="de")
    parser.add_argument("--target", default="en")
    parser.add_argument("--output", type=Path, default=Path("runs/translate"), help="a run found here is resumed")
    parser.add_argument("--optimizer", default="stream_adafactor")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--updates", type=int, default=600)
    parser.add_argument("--words", type=int, default=3000, help="vocabulary size on each side")
    parser.add_argument("--beam", type=int, default=2)
    args, train_flags = parser.parse_known_args()
    corpus = read_corpus(args)
    data, checkpoints = preprocess(args, corpus), args.output / args.optimizer
    schedule = [
        "--max-update",
        args.updates,
        "--total-num-update",
        args.updates,
        "--warmup-updates",
        args.updates // 10,
    ]
    optimizer = ["--optimizer", args.optimizer, "--lr", args.lr]
    fairseq("train", data, *RECIPE.split(), *optimizer, *schedule, "--save-dir", checkpoints, *train_flags)
    translations = translate(data, checkpoints / "checkpoint_last.pt", args.beam)
    bleu = corpus_bleu(translations, [corpus[f"test.{args.target}"]], tokenize="none", force=True)
    print(f"BLEU: {bleu.score:.2f}")


if __name__ == "__main__":
    main()
