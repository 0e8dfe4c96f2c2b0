import torch
from torch import nn

from bench.thesis.data import Images
from bench.thesis.simba import attack, success_rate


def one_at_a_time(model, image, label, order, step):
    """Algorithm 1 of Guo et al., on the true class's probability."""

    def probabilities(x):
        return model(x[None])[0].double().softmax(0)

    image = image.float()
    for iteration, where in enumerate(order, 1):
        for change in (-step, step):
            trial = image.clone()
            trial.view(-1)[where] = (trial.view(-1)[where] + change).clamp(0, 255)
            if probabilities(trial)[label] < probabilities(image)[label]:
                image = trial
                break
        if probabilities(image).argmax() != label:
            return iteration
    return 0


@torch.no_grad()
def test_the_batched_attack_is_the_papers(device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 4))
    model[1].weight.copy_(torch.randint(-9, 10, (4, 48)) / 1024)
    pixels = (torch.randint(6, (24, 4, 4, 3)) * 51).to(torch.uint8)  # a third at a range's end
    labels = model(pixels.float()).argmax(1)
    orders = torch.stack([torch.randperm(48)[:9] for _ in pixels])
    expected = [
        one_at_a_time(model, *case, 51) for case in zip(pixels, labels, orders, strict=True)
    ]
    assert 0 in expected
    assert len(set(expected)) > 4
    images = Images(pixels.float(), labels).to(device)
    assert attack(model.to(device), images, orders.to(device), 51).tolist() == expected
    assert torch.equal(images.pixels.cpu(), pixels.float())


def test_success_counts_the_images_fooled_so_far():
    assert [success_rate([1, 0, 7, 3], at) for at in (1, 3, 100)] == [25, 50, 75]
