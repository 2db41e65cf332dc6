"""Flower's ClientApp."""

from functools import cache

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from peers import notes, training
from peers.plan import Plan

app = ClientApp()


@cache
def site_loader(plan_file: str, site: int) -> training.Loader:
    """Kept between messages, as Flower's tutorial keeps its data set."""
    return training.open_loader(Plan.read(plan_file), site)


def unpack(message: Message, context: Context) -> tuple[Plan, int, nn.Module, training.Loader]:
    config = message.content["config"]
    plan = Plan.read(config["plan"])
    torch.set_num_threads(plan.threads)
    model = training.new_model(plan)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return plan, config["server-round"], model, site_loader(config["plan"], context.node_config["partition-id"])


@app.train()
def train(message: Message, context: Context) -> Message:
    plan, number, model, loader = unpack(message, context)
    training.train_round(plan, number, model, training.new_optimizer(plan, model), loader)
    notes.note_training(plan, number)
    metrics = MetricRecord({"num-examples": loader.samples})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    plan, number, model, loader = unpack(message, context)
    right, samples = training.score(plan, model, loader).tolist()
    notes.note_score(plan, number, [right, samples])
    metrics = MetricRecord({"accuracy": right / samples, "num-examples": samples})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
