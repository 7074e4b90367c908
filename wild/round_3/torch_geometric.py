"""PyTorch Geometric's models and data modules, on generated graphs."""

import torch
from lightning import seed_everything
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy
from torch_geometric.data import Batch, Data
from torch_geometric.data.lightning import LightningDataset, LightningNodeData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GAE, GAT, GCN, GIN, MLP, DistMult, global_add_pool
from torch_geometric.transforms import RandomLinkSplit, RandomNodeSplit
from torch_geometric.utils import erdos_renyi_graph, stochastic_blockmodel_graph

from ._training import Plain, accuracy, fit, loaders, split


class OnGraphs(Plain):
    def training_step(self, data):
        loss = self.loss(data)
        self.log("train_loss", loss, batch_size=len(data.y))
        return loss

    def validation_step(self, data):
        self.log("val_acc", accuracy(*self.answers(data))["accuracy"], batch_size=len(data.y))


class NodeClassifier(OnGraphs):
    def loss(self, data):
        logits = self.model(data.x, data.edge_index)
        return cross_entropy(logits[data.train_mask], data.y[data.train_mask])

    def answers(self, data):
        return self.model(data.x, data.edge_index).argmax(1)[data.val_mask], data.y[data.val_mask]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr, weight_decay=5e-4)


class GraphClassifier(OnGraphs):
    def __init__(self):
        super().__init__(GIN(4, 32, num_layers=3, jk="cat"), lr=0.01)
        self.head = MLP([32, 32, 5], norm="batch_norm", dropout=0.5)

    def forward(self, data):
        return self.head(global_add_pool(self.model(data.x, data.edge_index), data.batch))

    def loss(self, data):
        return cross_entropy(self(data), data.y)

    def answers(self, data):
        return self(data).argmax(1), data.y


class LinkPredictor(OnGraphs):
    def loss(self, data):
        z = self.model.encode(data.x, data.edge_index)
        return self.model.recon_loss(z, data.pos_edge_label_index)


class Triples(Plain):
    def loss(self, head, relation, tail):
        return self.model.loss(head, relation, tail)


def communities(size=150):
    y = torch.arange(4).repeat_interleave(size)
    edges = stochastic_blockmodel_graph([size] * 4, 0.004 + 0.04 * torch.eye(4))
    return Data(x=0.35 * torch.randn(4, 16)[y] + torch.randn(len(y), 16), edge_index=edges, y=y)


def node_attention():
    seed_everything(0)
    data = RandomNodeSplit(num_val=200, num_test=0)(communities())
    module = NodeClassifier(GAT(16, 32, 2, out_channels=4, heads=4, dropout=0.6), lr=5e-3)
    fit(module, LightningNodeData(data, loader="full"), epochs=150)
    return accuracy(*module.answers(data))


def graph_density():
    seed_everything(1)
    graphs = []
    for y in torch.randint(5, (1000, 1)):
        nodes = int(torch.randint(14, 20, ()))
        edges = erdos_renyi_graph(nodes, 0.08 + 0.12 * int(y))
        graphs.append(Data(x=torch.eye(4)[torch.randint(4, (nodes,))], edge_index=edges, y=y))
    module = GraphClassifier()
    fit(module, LightningDataset(graphs[:800], graphs[800:], batch_size=32), epochs=12)
    return accuracy(*module.answers(Batch.from_data_list(graphs[800:])))


def links():
    seed_everything(2)
    cut = RandomLinkSplit(
        0.0, 0.15, is_undirected=True, split_labels=True, add_negative_train_samples=False
    )
    training, _, held_out = cut(communities())
    model = GAE(GCN(16, 32, 2, out_channels=16))
    fit(LinkPredictor(model, lr=0.01), DataLoader([training]), epochs=150)
    z = model.encode(held_out.x, held_out.edge_index)
    area, _ = model.test(z, held_out.pos_edge_label_index, held_out.neg_edge_label_index)
    return {"area under ROC": area, "guessing": 0.5}


def knowledge_graph():
    """Each of four relations pairs up ten kinds of entity."""
    seed_everything(3)
    head, relation, tail = torch.cartesian_prod(*map(torch.arange, (200, 4, 200))).T
    triples = torch.stack([head, relation, tail])[:, (head + tail) % 10 == relation]
    training, (head, relation, tail) = split(*triples[:, torch.randperm(triples.shape[1])[:8000]])
    model = DistMult(200, 4, hidden_channels=32)
    fit(Triples(model, lr=0.01), *loaders(training, (head, relation, tail), 256), epochs=12)
    scores = torch.cat([model(head, relation, tail), model(head, relation, (tail + 5) % 200)])
    area = roc_auc_score(torch.arange(len(scores)) < len(head), scores.detach())
    return {"area under ROC": area, "guessing": 0.5}


HEALTHY = {
    "node_attention": node_attention,
    "graph_density": graph_density,
    "links": links,
    "knowledge_graph": knowledge_graph,
}
