// Every page works without scripts. They keep it fresh, say when it is not, and act in place.
import { submitInPlace } from "./duly-actions.js";
import { adoptNotice } from "./duly-notices.js";
import { guardPresses } from "./duly-presses.js";
import { keepFresh } from "./duly-refresh.js";

document.body.classList.add("scripted");
adoptNotice();
guardPresses();
submitInPlace();
keepFresh();
