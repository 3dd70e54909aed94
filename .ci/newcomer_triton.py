"""Print the version of the Triton that comes with the torch which pip would choose here."""

import json
import re
import subprocess
import sys

command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--no-deps"]
(torch,) = json.loads(subprocess.check_output([*command, "--report", "-", "torch"]))["install"]
(wanted,) = (line for line in torch["metadata"]["requires_dist"] if re.match(r"triton\b", line))
print(re.findall(r"\d+\.\d+\.\d+", wanted)[0])
