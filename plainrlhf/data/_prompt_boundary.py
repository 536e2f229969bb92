"""Where a prompt ends and its answers start, when the answers repeat it or there is no other."""

import itertools
import os
import re

from plainrlhf.chat import Row, Unusable
from plainrlhf.chat.values import as_chat
from plainrlhf.console import UserError
from plainrlhf.data._raw_rows import ANSWERS_NEEDED, Kind
from plainrlhf.records import Chat

_HH_TURN = "\n\nAssistant:"
# An opening is taken for a real prompt if it has a number, ends a sentence, or is longer than a stock phrase.
_DISTINCTIVE = r"(?s)[\d=.?!:。？！：]|.{40}"
_ASKING = ("system", "user")


def is_blank(text: str | Chat) -> bool:
    if isinstance(text, str):
        return not text.strip()
    return not any(message["content"].strip() or message.get("tool_calls") for message in text[-1:])


def strings(texts: list[str], kind: Kind, notes: set[str]) -> tuple[str | None, list[str]]:
    """Take an implicit prompt off the front of whole texts."""
    if len(texts) == 1 and kind == "prompts":
        return texts[0], []
    shared = os.path.commonprefix(texts)
    if len(texts) == 1 or (kind == "texts" and _HH_TURN not in shared):
        return None, texts
    if _HH_TURN in shared:
        shared = shared[: shared.rindex(_HH_TURN) + len(_HH_TURN)]
        needed = [text[len(shared) :] for text in texts[: ANSWERS_NEEDED[kind]]]
        if any(map(is_blank, needed)):
            raise Unusable("empty answer")
        if any("\n\nHuman:" in answer for answer in needed):
            notes.add("the sides part early, so later Human turns are trained too; --chat would leave them out")
    return shared, [text[len(shared) :] for text in texts]


def in_one_form(prompt: str | Chat | None, answers: list[str | Chat]) -> tuple[str | Chat | None, list[str | Chat]]:
    """One answer may be a whole chat, or stand at the prompt's end, while the other is only the last reply."""
    replies = [as_chat(answer, "assistant") for answer in answers]
    if isinstance(prompt, list) and len(replies) == 2 and prompt[-1:] in replies:
        prompt = prompt[:-1]
    whole = [chat for chat in replies if chat and chat[0]["role"] in _ASKING]
    if len(whole) != 1 or len(replies) != 2:
        return prompt, answers
    asking = whole[0][: 1 + max(index for index, message in enumerate(whole[0]) if message["role"] in _ASKING)]
    return prompt, [chat if chat is whole[0] or not chat else asking + chat for chat in replies]


def chats(
    given: str | Chat | None, texts: list[str | Chat], for_sampling: bool, notes: set[str]
) -> tuple[Chat, list[Chat]]:
    """The prompt, with any messages that two whole chats begin with alike, and the answers."""
    if given is None and for_sampling and len(texts) == 1:
        prompt = as_chat(texts[0], "user")
        while prompt and prompt[-1]["role"] == "assistant":  # a whole chat: its last reply is what we sample
            prompt = prompt[:-1]
            notes.add("the chat's last reply is left out, to be sampled")
        return prompt, []
    if given is None and any(isinstance(text, str) and not text.lstrip().startswith("Human:") for text in texts):
        raise UserError(
            "plain texts with no prompt cannot become chats. Drop --chat and --system-prompt, or name the prompt with "
            "--columns prompt=COLUMN."
        )
    prompt = as_chat(given or [], "user")
    answers = [as_chat(text, "assistant") for text in texts]
    if not answers or not all(answer and answer[0]["role"] in _ASKING for answer in answers):
        return list(prompt), answers
    shared = 0
    while len(answers) > 1 and shared < min(map(len, answers)) - 1 and answers[0][shared] == answers[1][shared]:
        shared += 1
    return _not_repeated(prompt, answers[0], notes) + answers[0][:shared], [answer[shared:] for answer in answers]


def _not_repeated(prompt: Chat, whole: Chat, notes: set[str]) -> Chat:
    """The prompt's messages that have to go before an answer which is a whole chat."""
    ours, theirs = ([(each["role"], each["content"].strip()) for each in chat] for chat in (prompt, whole))
    if set(ours) <= set(theirs):
        return []
    for overlap in range(min(len(ours), len(theirs)), 0, -1):
        if ours[-overlap:] == theirs[:overlap]:
            return prompt[:-overlap]
    if prompt[-1]["role"] != "user" and whole[0]["role"] != "system":  # the whole chat goes on from it
        return prompt
    system = []
    if prompt[0]["role"] == "system" and whole[0]["role"] != "system":
        system = prompt[:1]
    if not set(ours[len(system) :]) <= set(theirs):
        notes.add("the prompt is left out, since the answers are whole chats that start otherwise")
    return system


def is_started(prompt: Chat, answers: list[Chat]) -> bool:
    """Do the answers continue the prompt's last turn?"""
    if not prompt or prompt[-1]["role"] != "assistant" or prompt[-1].get("tool_calls"):
        return False
    return all(answer[0]["role"] == "assistant" for answer in answers if answer)


def question(row: Row, is_given: bool) -> list[str]:
    """What identifies a prompt, whatever the model and the script. A text without one stands for itself."""
    if row.is_chat:
        first_answer: Chat = next(iter(row.answers), [])
        asking = itertools.takewhile(lambda message: message["role"] != "assistant", first_answer)
        return [message["content"].strip() for message in (*row.prompt, *asking)]
    if is_given or not row.answers or (row.prompt or "").endswith(_HH_TURN):
        return [row.prompt.strip()]
    return [(row.prompt or "") + row.answers[0]]


def known_by(row: Row, has_prompt_column: bool) -> list[object]:
    """The texts that make this row a leak if another data set has one of them too.

    That is its prompt. But two unrelated pairs of whole texts often begin with the same few words, such as "This is
    a". So such a pair is known by each whole text, and by its opening only if that is distinctive.
    """
    if row.is_chat or has_prompt_column or len(row.answers) < 2 or (row.prompt or "").endswith(_HH_TURN):
        return [row.question]
    texts: list[object] = [[(row.prompt or "") + answer] for answer in row.answers]
    if re.search(_DISTINCTIVE, row.opening):
        texts.append(row.question)
    return texts


def shared_opening(prompt: str | None, answers: list[str]) -> str:
    """The whole words with which both texts of a pair begin, if nothing else says where their prompt ends."""
    if len(answers) < 2 or (prompt or "").endswith(_HH_TURN):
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
            root = opening
            root_words = words
    return shortest


def answers_nothing(row: Row, is_given: bool) -> bool:
    """Is there a place for a prompt, and no text in it?"""
    if not row.is_chat:
        return is_given and is_blank(row.prompt)
    chat = row.prompt + row.answers[0]
    last_answer = max((index for index, message in enumerate(chat) if message["role"] == "assistant"), default=0)
    if asked := [message["content"] for message in chat[:last_answer] if message["role"] == "user"]:
        return all(map(is_blank, asked))
    return is_given and not last_answer
