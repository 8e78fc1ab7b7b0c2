// Starts Pyodide under Node, and calls the `main` of a Python script in it. check_browser.py calls this.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [folder, checkout, script, ...scriptArguments] = process.argv.slice(2);
const { loadPyodide } = await import(pathToFileURL(join(folder, "node_modules/pyodide/pyodide.mjs")));
const pyodide = await loadPyodide();

// A notebook's output counts as a terminal, so minigrad would show a compile's progress there.
const writer = (stream) => ({ write: (bytes) => (stream.write(Buffer.from(bytes)), bytes.length), isatty: true });
pyodide.setStdout({ ...writer(process.stdout), isatty: false });
pyodide.setStderr(writer(process.stderr));

pyodide.mountNodeFS("/downloads", folder);
pyodide.mountNodeFS("/checkout", checkout);
try {
  pyodide.runPython(readFileSync(script, "utf-8"), { filename: script });
  await pyodide.globals.get("main")(pyodide.toPy(scriptArguments));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
