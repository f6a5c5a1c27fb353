"""The page in a second browser. An added script prints what it shows, so no driver is needed."""

import json
import shutil
import subprocess

import pytest
import samples

FIREFOX = shutil.which("firefox") or shutil.which("firefox-esr")
PREFERENCES = {
    "browser.dom.window.dump.enabled": True,
    # These keep it off the network.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}
READER = """<script>
byId("search").value = "head";
byId("search").dispatchEvent(new Event("input"));
const head = document.querySelector('#icicle [title^="head ("]');
dump("\\nshown " + JSON.stringify({
  flops: Number(document.querySelector("#modules td[data-key=flops]").title),
  share: head.offsetWidth / byId("icicle").offsetWidth,
  dots: document.querySelectorAll("#roofline circle").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
}) + "\\n");
</script></body>"""


@pytest.mark.skipif(FIREFOX is None, reason="needs firefox on the PATH")
def test_the_page_works_in_firefox(tmp_path):
    p, page = samples.saved(), tmp_path / "page.html"
    page.write_text(p.html(device="H100").replace("</body>", READER), encoding="utf-8")
    (tmp_path / "user.js").write_text(
        "".join(f'user_pref("{key}", {json.dumps(value)});\n' for key, value in PREFERENCES.items())
    )
    flags = ["--headless", "--no-remote", "--profile", tmp_path, "--screenshot", tmp_path / "a.png"]
    done = subprocess.run(
        [FIREFOX, *flags, page.as_uri()], capture_output=True, text=True, timeout=120, check=True
    )
    shown = json.loads(done.stdout.partition("\nshown ")[2].partition("\n")[0])
    assert shown["flops"] == p.flops("head") and shown["dots"] and not shown["overflows"]
    assert shown["share"] == pytest.approx(p.flops("head") / p.flops(), abs=0.005)
