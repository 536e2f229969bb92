"""Where a prompt ends and its answers start, when the answers repeat the prompt or no column holds it."""

import os

from plainrlhf.chat import Row, Unusable
from plainrlhf.chat.values import as_chat
from plainrlhf.console import UserError
from plainrlhf.data._raw_rows import ANSWERS_NEEDED, Kind
from plainrlhf.records import Chat

HH_TURN = "\n\nAssistant:"  # starts an answer in Anthropic's HH transcripts
_PROMPT_ROLES = ("system", "user")


def is_blank(text: str | Chat) -> bool:
    """A chat is blank if its last message has neither text nor a tool call."""
    if isinstance(text, str):
        return not text.strip()
    return not text or not (text[-1]["content"].strip() or text[-1].get("tool_calls"))


def split_strings(texts: list[str], kind: Kind, notes: set[str]) -> tuple[str | None, list[str]]:
    """Whole texts as their implicit prompt and their answers. The prompt is None if the texts are trained whole."""
    if len(texts) == 1 and kind == "prompts":
        return texts[0], []
    prompt = os.path.commonprefix(texts)
    if len(texts) == 1 or (kind == "texts" and HH_TURN not in prompt):
        return None, texts
    if HH_TURN in prompt:
        prompt = prompt[: prompt.rindex(HH_TURN) + len(HH_TURN)]
        needed = [text[len(prompt) :] for text in texts[: ANSWERS_NEEDED[kind]]]
        if any(map(is_blank, needed)):
            raise Unusable("empty answer")
        if any("\n\nHuman:" in answer for answer in needed):
            notes.add("the sides part early, so later Human turns are trained too; --chat would leave them out")
    return prompt, [text[len(prompt) :] for text in texts]


def _is_whole_chat(answer: Chat) -> bool:
    """True if the answer starts with its own prompt, and not with the assistant's reply."""
    return bool(answer) and answer[0]["role"] in _PROMPT_ROLES


def in_one_form(prompt: str | Chat | None, answers: list[str | Chat]) -> tuple[str | Chat | None, list[str | Chat]]:
    """Give both answers of a pair the same form.

    In some files one answer is a whole chat, or stands at the prompt's end, while the other is only the last reply.
    """
    chats = [as_chat(answer, "assistant") for answer in answers]
    if len(chats) != 2:
        return prompt, answers
    if isinstance(prompt, list) and prompt[-1:] in chats:
        prompt = prompt[:-1]
    whole_chats = list(filter(_is_whole_chat, chats))
    if len(whole_chats) != 1:
        return prompt, answers
    (whole,) = whole_chats
    last_question = max(index for index, message in enumerate(whole) if message["role"] in _PROMPT_ROLES)
    before_the_reply = whole[: last_question + 1]
    return prompt, [chat if chat is whole or not chat else before_the_reply + chat for chat in chats]


def split_chats(
    given_prompt: str | Chat | None, texts: list[str | Chat], for_sampling: bool, notes: set[str]
) -> tuple[Chat, list[Chat]]:
    """The prompt and the answers as chats. Messages with which two whole chats both begin go to the prompt."""
    if given_prompt is None and for_sampling and len(texts) == 1:
        prompt = as_chat(texts[0], "user")
        while prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
            notes.add("the chat's last reply is left out, to be sampled")
        return prompt, []
    has_plain_text = any(isinstance(text, str) and not text.lstrip().startswith("Human:") for text in texts)
    if given_prompt is None and has_plain_text:
        raise UserError(
            "plain texts with no prompt cannot become chats. Drop --chat and --system-prompt, or name the prompt with "
            "--columns prompt=COLUMN."
        )
    prompt = as_chat(given_prompt or [], "user")
    answers = [as_chat(text, "assistant") for text in texts]
    if not answers or not all(map(_is_whole_chat, answers)):
        return list(prompt), answers
    shared = _shared_message_count(answers)
    return _not_repeated(prompt, answers[0], notes) + answers[0][:shared], [answer[shared:] for answer in answers]


def _shared_message_count(chats: list[Chat]) -> int:
    """How many messages both chats of a pair begin with. Each keeps at least its last message as its answer."""
    if len(chats) < 2:
        return 0
    most = min(map(len, chats)) - 1
    count = 0
    while count < most and chats[0][count] == chats[1][count]:
        count += 1
    return count


def _not_repeated(prompt: Chat, whole: Chat, notes: set[str]) -> Chat:
    """The prompt's messages that have to go in front of an answer which is a whole chat."""
    in_prompt = [(message["role"], message["content"].strip()) for message in prompt]
    in_whole = [(message["role"], message["content"].strip()) for message in whole]
    if set(in_prompt) <= set(in_whole):
        return []
    for overlap in range(min(len(in_prompt), len(in_whole)), 0, -1):
        if in_prompt[-overlap:] == in_whole[:overlap]:
            return prompt[:-overlap]
    chat_continues_prompt = prompt[-1]["role"] != "user" and whole[0]["role"] != "system"
    if chat_continues_prompt:
        return prompt
    system = []
    if prompt[0]["role"] == "system" and whole[0]["role"] != "system":
        system = prompt[:1]
    if not set(in_prompt[len(system) :]) <= set(in_whole):
        notes.add("the prompt is left out, since the answers are whole chats that start otherwise")
    return system


def is_started(prompt: Chat, answers: list[Chat]) -> bool:
    """True if the prompt ends inside an assistant's turn, which the answers continue."""
    if not prompt or prompt[-1]["role"] != "assistant" or prompt[-1].get("tool_calls"):
        return False
    return all(answer[0]["role"] == "assistant" for answer in answers if answer)


def answers_nothing(row: Row, has_prompt_column: bool) -> bool:
    """True if the row has a place for a prompt, such as a column or a user's message, and that place is empty."""
    if not row.is_chat:
        return has_prompt_column and is_blank(row.prompt)
    chat = row.prompt + row.answers[0]
    last_reply = max((index for index, message in enumerate(chat) if message["role"] == "assistant"), default=0)
    questions = [message["content"] for message in chat[:last_reply] if message["role"] == "user"]
    if questions:
        return all(map(is_blank, questions))
    return has_prompt_column and last_reply == 0
