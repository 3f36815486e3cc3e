// Builds the bundle that the Python package ships. With --check, only compares it with the one that is there.
import { readFile, writeFile } from "node:fs/promises";
import { build } from "esbuild";

const { outputFiles } = await build({
  absWorkingDir: import.meta.dirname,
  entryPoints: [
    { in: "src/index.tsx", out: "widget" },
    { in: "src/styles/index.css", out: "widget" },
  ],
  outdir: "../fuser_magic/display/static",
  banner: { js: "/* Built from js/. Includes Preact: (c) 2015-present Jason Miller, MIT licence. */" },
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  write: false,
});

for (const { path, text } of outputFiles) {
  if (!process.argv.includes("--check")) {
    await writeFile(path, text);
  } else if (text !== (await readFile(path, "utf8").catch(() => ""))) {
    console.error(`${path} is stale: run "npm run build" in js/.`);
    process.exitCode = 1;
  }
}
