"""Times a pretrained model's reply that quotes its prompt, with and without lookup."""

import argparse
import statistics
import time

import envoi.language

TEXT = (
    "The harbour at Port Ellen closes to small boats when the wind passes thirty knots. Skippers "
    "who are already at sea should call the harbour office on channel twelve, and wait behind the "
    "northern breakwater until a pilot comes out. Fuel is sold on weekdays from eight until noon, "
    "and fresh water is free at every berth. Visitors may stay for three nights without booking, "
    "but must leave the inner quay clear for the ferry, which arrives twice a day in summer."
)
PROMPTS = {
    "quoting": f"Repeat this notice word for word:\n\n{TEXT}",
    "not quoting": "Tell a short story about a lighthouse keeper.",
}
MAX_TOKENS = 100
ROUNDS = 5


def time_reply(
    model: envoi.language.LanguageModel, prompt: str, speculate: str | None
) -> tuple[str, float]:
    """The reply, and its tokens a second from the first piece on."""
    messages = [{"role": "user", "content": prompt}]
    reply = model.chat(messages, max_tokens=MAX_TOKENS, temperature=0, speculate=speculate)
    text = next(reply)
    given, start = len(reply.tokens), time.perf_counter()
    text += "".join(reply)
    return text, (len(reply.tokens) - given) / (time.perf_counter() - start)


def compare(model: envoi.language.LanguageModel, prompt: str) -> str:
    texts, rates = set(), {None: list[float](), "lookup": []}
    for _ in range(ROUNDS):
        for speculate, own_rates in rates.items():
            text, rate = time_reply(model, prompt, speculate)
            texts.add(text)
            own_rates.append(rate)
    plain, guessing = map(statistics.median, rates.values())
    verdict = "the same text" if len(texts) == 1 else "DIFFERENT TEXTS"
    return f"{plain:.0f} tokens/s, with lookup {guessing:.0f}, {guessing / plain:.2f}x, {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language.lookup")
    parser.add_argument("files", nargs="+", help="exports of a model that was trained to chat")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for path in arguments.files:
        model = envoi.language.load(path, arguments.device)
        for name, prompt in PROMPTS.items():
            print(f"{path}, {name}: {compare(model, prompt)}", flush=True)


if __name__ == "__main__":
    main()
