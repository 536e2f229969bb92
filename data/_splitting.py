"""Where a prompt ends and its answers start, when the answers repeat it or there is no other."""

import os
import re
from typing import Any

from console import UserError
from data._values import Chat, Unusable, as_chat

_HH_TURN = "\n\nAssistant:"


def is_blank(text: str | Chat) -> bool:
    if isinstance(text, str):
        return not text.strip()
    return not any(message["content"].strip() or message.get("tool_calls") for message in text[-1:])


def is_transcript(prompt: str | None) -> bool:
    """As HH-RLHF writes a chat."""
    return (prompt or "").rstrip().endswith(_HH_TURN)


def strings(texts: list[Any], kind: str, notes: set[str]) -> tuple[str | None, list[str]]:
    """Take an implicit prompt off the front of whole texts."""
    if len(texts) == 1:
        return (texts[0], []) if kind == "prompts" else (None, texts)
    shared = os.path.commonprefix(texts)
    if _HH_TURN in shared:
        shared = shared[: shared.rindex(_HH_TURN) + len(_HH_TURN)]
        answers = [text[len(shared) :] for text in texts[: {"pairs": 2, "texts": 1, "prompts": 0}[kind]]]
        if any(map(is_blank, answers)):
            raise Unusable("empty answer")
        if any("\n\nHuman:" in answer for answer in answers):
            notes.add("the sides part early, so later Human turns are trained too; --chat would leave them out")
    elif kind == "texts":
        return None, texts
    return shared, [text[len(shared) :] for text in texts]


def chats(given: Any, texts: list[Any], for_sampling: bool, notes: set[str]) -> tuple[Chat, list[Chat]]:
    if given is None and for_sampling and len(texts) == 1:
        prompt = as_chat(texts[0], "user")
        while prompt and prompt[-1]["role"] == "assistant":  # a whole chat: its last reply is what we sample
            prompt = prompt[:-1]
            notes.add("the chat's last reply is left out, to be sampled")
        return prompt, []
    if given is None and any(isinstance(text, str) and not text.lstrip().startswith("Human:") for text in texts):
        raise UserError("plain texts with no prompt cannot become chats. Drop --chat, or add --columns prompt=NAME.")
    prompt, answers = as_chat(given or [], "user"), [as_chat(text, "assistant") for text in texts]
    if not answers or not all(answer and answer[0]["role"] in ("system", "user") for answer in answers):
        return list(prompt), answers
    before, shared = _not_repeated(prompt, answers[0], notes), 0
    while len(answers) > 1 and shared < min(map(len, answers)) - 1 and answers[0][shared] == answers[1][shared]:
        shared += 1
    return before + answers[0][:shared], [answer[shared:] for answer in answers]


def _not_repeated(prompt: Chat, whole: Chat, notes: set[str]) -> Chat:
    """The prompt's messages that have to go before an answer which is a whole chat."""
    ours, theirs = ([(each["role"], each["content"].strip()) for each in chat] for chat in (prompt, whole))
    if set(ours) <= set(theirs):
        return []
    if overlap := next((n for n in range(min(len(ours), len(theirs)), 0, -1) if ours[-n:] == theirs[:n]), 0):
        return prompt[:-overlap]
    if prompt[-1]["role"] != "user" and whole[0]["role"] != "system":
        return prompt
    system = prompt[:1] if prompt[0]["role"] == "system" != whole[0]["role"] else []
    if not set(ours[len(system) :]) <= set(theirs):
        notes.add("the prompt is left out, since the answers are whole chats that start otherwise")
    return system


def is_started(prompt: Chat, answers: list[Chat]) -> bool:
    """Do the answers continue the prompt's last turn?"""
    turns = [*prompt[-1:], *(message for answer in answers for message in answer[:1])]
    return bool(prompt) and all(each["role"] == "assistant" for each in turns) and not prompt[-1].get("tool_calls")


def question(prompt: Any, answers: list[Any], is_given: bool) -> Any:
    """What identifies a prompt, whatever the model and the script. A text without one stands for itself."""
    if isinstance(prompt, list):
        chat = prompt + (answers[0] if answers else [])
        end = next((i for i in range(len(prompt), len(chat)) if chat[i]["role"] == "assistant"), len(chat))
        return [message["content"].strip() for message in chat[:end]]
    if is_given or not answers or (prompt or "").endswith(_HH_TURN):
        return [prompt.strip()]
    return [(prompt or "") + answers[0]]


def shared_opening(prompt: Any, answers: list[Any]) -> str:
    """The whole words with which both texts of a pair begin, if nothing else says where their prompt ends."""
    if isinstance(prompt, list) or len(answers) < 2 or (prompt or "").endswith(_HH_TURN):
        return ""
    texts = [(prompt or "") + answer for answer in answers]
    shared = os.path.commonprefix(texts)
    if any(re.match(r"\w", text[len(shared) :]) for text in texts):  # they part within a word
        shared = re.sub(r"(?<=\s)\w+\Z", "", shared)
    return shared.strip()


def shortest_openings(openings: set[str]) -> dict[str, str]:
    """Two answers may begin alike too. So an opening that continues another has the same prompt as that one."""
    spaced = sorted((" ".join(re.findall(r"\w+|\S", opening)) + " ", opening) for opening in openings)
    shortest: dict[str, str] = {}
    root_words = root = ""
    for words, opening in spaced:
        if root and words.startswith(root_words):
            shortest[opening] = root
        else:
            root_words, root = words, opening
    return shortest


def answers_nothing(prompt: Any, answers: list[Any], is_given: bool) -> bool:
    """Is there a place for a prompt, and no text in it?"""
    if not isinstance(prompt, list):
        return is_given and is_blank(prompt)
    chat = prompt + answers[0]
    last_answer = max((index for index, message in enumerate(chat) if message["role"] == "assistant"), default=0)
    asked = [message["content"] for message in chat[:last_answer] if message["role"] == "user"]
    return all(map(is_blank, asked)) if asked else is_given and not last_answer
