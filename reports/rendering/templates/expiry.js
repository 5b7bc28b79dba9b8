// A run that was killed cannot rewrite its page, so the page compares the heartbeat's expiry with the clock.
const notice = document.getElementById("stopped");
if (Date.now() / 1000 > Number(notice.dataset.expiresAt)) {
  notice.hidden = false;
  for (const element of document.querySelectorAll(".while-running")) element.hidden = true;
}
