"""A real kernel, and IPython in a terminal."""

import subprocess
import sys

from jupyter_client.manager import start_new_kernel


def test_an_interrupt_and_an_await_leave_a_real_kernel_recording(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path))

    def run(source, on_output=lambda text: None):
        texts = []

        def collect(message):
            if message["msg_type"] == "stream":
                texts.append(message["content"]["text"])
                on_output(texts[-1])

        reply = client.execute_interactive(source, output_hook=collect, timeout=120, stop_on_error=False)
        return reply["content"].get("ename") or "".join(texts)

    try:
        run("import torch\ndef double(t):\n    return t * 2")
        run("%load_ext nbkit\n%immediate_on --i-know\nimport asyncio, nbkit\nx = torch.ones(2)")
        loop = "print('looping', flush=True)\nwhile True:\n    junk = torch.nn.ReLU()(x) + 1"
        assert run(loop, lambda text: manager.interrupt_kernel()) == "KeyboardInterrupt"
        run("await asyncio.sleep(0.01)\ny = double(torch.ones(2))")
        stack = "print(nbkit.get_mode(), *nbkit.get_graph('y').nodes[-1].stack, sep='; ')"
        assert run(stack) == "immediate; In[4], line 2; In[1], line 3, in double\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_in_a_terminal_a_picture_is_a_listing(tmp_path):
    cells = "%load_ext nbkit\n%immediate_on --i-know\nimport torch\ny = torch.ones(2) * 2\n"
    cells += "%graph\n%explore\ny @ y[:1]\n"
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner", f"--ipython-dir={tmp_path}"]
    shown = subprocess.run(command, input=cells, capture_output=True, text=True, timeout=120).stdout
    assert "y = mul(%1, 2)  float32 (2,)  # In[4], line 1" in shown
    assert "it needs a running notebook" in shown
    assert "#0 In[7], line 1  y @ y[:1]" in shown
