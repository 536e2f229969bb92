import kit
import pytest
import torch
import transformers


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in kit.PAIRS[:4]],
        [{"text": pair["prompt"] + pair["chosen"]} for pair in kit.PAIRS[:4]],
    ],
)
def test_losses_equal_trl(rows):
    folder = kit.tiny("qwen2")
    ours = [line["loss"] for line in kit.train("sft", model=folder, dataset=rows, max_steps=4, micro_batch_tokens=60)]
    assert ours == pytest.approx(kit.trl_losses("SFT", kit.stock(folder), folder, rows), abs=1e-4)
    assert ours[-1] < ours[0] - 0.1


def test_every_assistant_turn_is_trained_and_nothing_else():
    chat = [message for row in kit.CHATS[:2] for message in row["prompt"] + row["chosen"]]
    metrics = kit.train("sft", dataset=[{"messages": chat}], max_steps=1)
    tokenizer, ids, labels = transformers.AutoTokenizer.from_pretrained(kit.tiny()), [], []
    for question, answer in (chat[:2], chat[2:]):
        context = "\n" * bool(ids) + f"<|im_start|>user\n{question['content']}<|im_end|>\n<|im_start|>assistant\n"
        context, answer = tokenizer.encode(context), tokenizer.encode(answer["content"] + "<|im_end|>")
        ids, labels = ids + context + answer, labels + [-100] * len(context) + answer
    expected = kit.stock(kit.tiny())(torch.tensor([ids]), labels=torch.tensor([labels])).loss
    assert metrics[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_the_saved_model_answers_and_stops_under_stock_generate():
    kit.train("sft", dataset=kit.CHATS[:2], max_steps=60, learning_rate=0.01, lr_schedule="constant")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    inputs = tokenizer.apply_chat_template(kit.CHATS[1]["prompt"], add_generation_prompt=True, return_tensors="pt")
    answer = kit.stock("run").generate(**inputs, max_new_tokens=60)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == kit.CHATS[1]["chosen"][0]["content"] + "<|im_end|>"


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_lora_on_a_base_model_trains_the_rows_of_chat_tokens(kind):
    kit.train("sft", model=kit.tiny(kind), dataset=kit.CHATS[:4], lora_rank=2, merge_lora=True)
    before, after = kit.stock(kit.tiny(kind)), kit.stock("run")
    changed = (before.lm_head.weight != after.lm_head.weight).any(1).nonzero()[:, 0].tolist()
    assert transformers.AutoTokenizer.from_pretrained("run").convert_ids_to_tokens(changed) == [
        "<|im_start|>",
        "<|im_end|>",
    ]


def test_each_epoch_visits_each_row_once_in_a_new_order():
    rows = [{"text": "a" + "!" * 2**power} for power in range(5)]
    tokens = [line["tokens"] for line in kit.train("sft", dataset=rows, batch_size=1, epochs=2, max_steps=None)]
    assert sorted(tokens[:5]) == sorted(tokens[5:]) == [2, 3, 5, 9, 17]
    assert tokens[:5] != tokens[5:]
