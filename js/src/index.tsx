import { render } from "preact";
import { App } from "./App";
import { connect, Kernel, type Model } from "./kernel";

export default {
  render({ model, el }: { model: Model; el: HTMLElement }) {
    const { ask, close } = connect(model);
    render(
      <Kernel.Provider value={ask}>
        <App overview={model.get("overview")} />
      </Kernel.Provider>,
      el,
    );
    return () => {
      render(null, el);
      close();
    };
  },
};
