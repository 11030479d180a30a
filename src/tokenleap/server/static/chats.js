// Chats in the browser's storage. Each has a key of its own, so that two tabs do not overwrite each other's.

const PREFIX = "tokenleap.chat.";
const CURRENT = "tokenleap.current";
const VERSION = 1;

// A browser may refuse storage altogether. The page then works without it, and `save` says so.
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

export function newChat(settings) {
  return { version: VERSION, id: `${Date.now()}-${Math.random().toString(36).slice(2)}`, settings, turns: [] };
}

// The newest first.
export function savedChats() {
  const keys = (attempt(() => Object.keys(localStorage)) ?? []).filter((key) => key.startsWith(PREFIX));
  const chats = keys.sort().reverse().map((key) => attempt(() => JSON.parse(localStorage.getItem(key))));
  return chats.filter((chat) => chat?.version === VERSION && chat.turns?.length);
}

// The one that this tab had open, or in a new tab the newest.
export function currentChat() {
  const id = attempt(() => sessionStorage.getItem(CURRENT));
  return savedChats().find((chat) => !id || chat.id === id);
}

// Returns whether it could.
export function save(chat) {
  return attempt(() => {
    sessionStorage.setItem(CURRENT, chat.id);
    if (chat.turns.length) localStorage.setItem(PREFIX + chat.id, JSON.stringify(chat));
    return true;
  });
}

export function remove(chat) {
  attempt(() => localStorage.removeItem(PREFIX + chat.id));
}
