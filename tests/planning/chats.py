"""Chats whose turns are documents of their own, since the history drops their reasoning."""

import json

import numpy as np

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }};{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_chats(folder, count=48, prompt=120, most_turns=4, longest_answer=30):
    """Return the overrides that train on them. Each byte is a token."""
    rng = np.random.default_rng(0)

    def text(least, most):
        return "".join(rng.choice(list("abcdefgh"), rng.integers(least, most + 1)))

    system = [{"role": "system", "content": text(prompt, prompt)}] * bool(prompt)
    with (folder / "chats.jsonl").open("w") as file:
        for _ in range(count):
            messages = list(system)
            for _ in range(rng.integers(1, most_turns + 1)):
                answer = {"content": text(2, longest_answer), "reasoning_content": text(5, 20)}
                messages.append({"role": "user", "content": text(3, 12)})
                messages.append({"role": "assistant", **answer})
            print(json.dumps({"messages": messages}), file=file)
    (folder / "chat.jinja").write_text(TEMPLATE)
    return f"data.path={folder / 'chats.jsonl'} data.chat_template={folder / 'chat.jinja'}"
