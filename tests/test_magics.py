"""What every magic has: help, completion and plain errors. And what `%workspace` says is outdated."""

import pytest
from IPython.core.error import UsageError

import nbkit
from nbkit.notebook.extension import COMMANDS

NET = "net = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))\nx = -torch.ones(2)"


def offered(nb, line):
    return nb.shell.complete(None, line, len(line))[1]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_every_magic_has_help_and_completes_its_flags(nb, capsys, command):
    nb(f"%{command.name} --help")
    text = capsys.readouterr().out
    flags = [flag for option in command.arguments for flag in option.flags if flag.startswith("--")]
    assert all(word in text for word in (f"%{command.name}", *flags))
    assert set(offered(nb, f"%{command.name} --")) == {*flags, "--help"}


def test_tab_offers_addresses_one_step_at_a_time(nb):
    nb(f"{NET}\n%immediate_on\nloss = net(net(x)).sum()")
    assert offered(nb, "%replay ne") == ["net"]
    assert {"net.0", "net.1", "net.grad"} <= set(offered(nb, "out = %replay loss x=f(a) net."))
    assert offered(nb, "%why net.1.r") == ["net.1.relu"]
    assert offered(nb, "%graph net#") == ["1", "2"]
    assert offered(nb, "%graph --direction r") == ["right"]
    assert offered(nb, "%%mode im") == ["immediate"]
    assert offered(nb, "%workspace d") == ["default"]
    nb("%unload_ext nbkit")
    assert offered(nb, "%graph --direction ri") != ["right"]


@pytest.mark.parametrize("magic", ["graph", "explore", "replay", "why", "workspace"])
def test_with_nothing_recorded_a_magic_says_how_to_start(nb, magic):
    assert "%immediate_on" in repr(nb(f"%{magic}"))
    if magic != "workspace":
        with pytest.raises(nbkit.Refusal, match="%immediate_on"):
            nb(f"%{magic} loss")


def test_a_mistyped_feed_gives_one_line(nb):
    nb(f"{NET}\n%immediate_on\ny = net(x)")
    with pytest.raises(UsageError) as error:
        nb("%replay y x=torch.onse(2)")
    assert (
        str(error.value) == "`x=torch.onse(2)` raised AttributeError: module 'torch' has no attribute 'onse'"
    )


def test_a_replay_that_trains_nothing_names_the_flag_that_would(nb, capsys):
    nb(f"{NET}\nopt = torch.optim.SGD(net.parameters(), 0.1)\n%immediate_on --i-know")
    nb(
        "for _ in range(3):\n    opt.zero_grad()\n    loss = net[0](x).sum()\n    loss.backward()\n    opt.step()"
    )
    before = nb["net"][0].bias.sum().item()
    nb("%replay loss --update")
    assert "--step" in capsys.readouterr().out
    nb("%replay --step loss --update")
    assert nb["net"][0].bias.sum().item() == pytest.approx(before - 0.2)


def test_the_workspace_lists_inner_values_as_they_were(nb):
    nb(f"{NET}\nnn.init.eye_(net[0].weight), nn.init.zeros_(net[0].bias)\n%immediate_on\ny = net(x)")
    rows = {row[0]: row[3] for row in nb("%workspace --all").table[1:]}
    assert (rows["net.0"], rows["net.1"]) == ("mean -1, -1 to -1", "mean 0, 0 to 0")
    for address in rows:
        nbkit.fetch(address)


def outdated(nb):
    return {row[0]: row[5] for row in nb("%workspace").table[1:] if row[5:] and row[5]}


def test_what_came_from_an_edited_cell_is_outdated_until_it_is_run_again(nb):
    nb("%immediate_on\nb = torch.ones(2) + 1\nextra = b * 2", "first")
    nb("c = b * 3", "second")
    nb("b = torch.ones(2) + 2", "first")
    assert outdated(nb)["c"] == "it comes from the old `b`; run In[3] again"
    nb("c = b * 3", "second")
    assert outdated(nb) == {}


def test_what_came_from_a_model_that_was_made_anew_is_outdated(nb):
    nb("%immediate_on\nnet = nn.Linear(2, 2)", "first")
    nb("y = net(torch.ones(2))", "second")
    nb("net = nn.Linear(2, 2)", "first")
    assert outdated(nb) == {"y": "it comes from the old `net.weight`; run In[3] again"}


def test_a_cell_that_builds_on_its_own_last_run_is_not_outdated(nb):
    nb("%immediate_on\nh = torch.ones(2)")
    for _ in range(3):
        nb("h = h + 1", "again")
    assert outdated(nb) == {}


def test_variables_that_changed_out_of_sight_are_outdated(nb):
    nb("%immediate_on\na = torch.ones(2) * 2\nb = a + 1\nc = b.sum()\nd = a * 5")
    nb("%mode off\nb = a + 2\nc = c.item()\nd.zero_();")
    assert outdated(nb) == {
        "b": "`b` was assigned again, unrecorded; run In[3] again",
        "c": "`c` is no longer a tensor; run In[2] again",
        "d": "`d` was changed in place, unrecorded; run In[2] again",
    }
